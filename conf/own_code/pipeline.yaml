# A pipeline with a model and a re-ranker of your own, from shop_code.py beside this file.
# It runs as it is, on the small synthetic log beside it:
#
#     evenhand run conf/own_code/pipeline.yaml
name: own_code

source:
  path: events.csv

model: {type: "shop_code:AlsoBought", damping: 0.3}

rerank:
  - {type: "shop_code:TailBonus", max_ndcg_loss: 0.05}
  - {type: fair, p: 0.3}
