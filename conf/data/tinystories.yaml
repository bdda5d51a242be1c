defaults: [base, _self_]

source: roneneldan/TinyStories # short stories in simple English, about 470M tokens
