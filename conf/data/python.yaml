defaults: [base, _self_]

source: builtin:python # a file, folder, glob, shard folder or Hub data set (org/name[:config[:split]][@revision]), or a list
