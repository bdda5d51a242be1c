defaults: [base, _self_]

source: HuggingFaceFW/fineweb-edu:sample-100BT # educational web pages: a random 100B of its 1.3T tokens
