defaults: [base, _self_]

name: muon
lr: ${by_width:0.025,-0.45,${size.width}}
weight_decay: 0.05
