defaults: [base, _self_]

source: HuggingFaceFW/fineweb-edu # educational web pages
hub:
  config: sample-100BT # a random 100B tokens; `default` is all 1.3T, ordered by crawl
