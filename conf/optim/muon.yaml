defaults: [base, _self_]

name: muon
lr: ${by_width:0.02,-0.35,${size.width}}
weight_decay: 0.05
