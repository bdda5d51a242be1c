"""Halves the start of each process that the tests launch.

Lightning imports torchmetrics, which imports these packages wherever they are installed. Here it is told that they are
not, as in a default install. All other code still finds them.
"""

import sys

HIDDEN = ("matplotlib", "scipy", "transformers")


class BeforeTorchmetrics:
    def find_spec(self, name, *_):
        if name == "torchmetrics" and not hasattr(self, "is_done"):
            from lightning_utilities.core import imports

            self.is_done = True
            imports.package_available = hiding(imports.package_available)
            imports.RequirementCache = hiding(imports.RequirementCache)


def hiding(ask):
    return lambda name=None, *more, **named: False if str(name).startswith(HIDDEN) else ask(name, *more, **named)


sys.meta_path.insert(0, BeforeTorchmetrics())
