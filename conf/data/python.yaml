defaults: [base, _self_]

source: builtin:python # a file, folder, glob, Hub data set or shard folder, or a list; builtin:python needs no network
