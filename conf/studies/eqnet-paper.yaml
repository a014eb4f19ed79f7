# The experiment of Machado, Brandão and Marques-Neto (2024). See benchmarks/eqnet-paper.md.
#
# Table 1:  evenhand compare conf/studies/eqnet-paper.yaml --set source.path=/data/ml/ratings.csv
# Table 2:  evenhand compare conf/studies/eqnet-paper.yaml --set source.format=netflix \
#               --set 'source.path=/data/netflix/combined_data_*.txt'
name: eqnet-paper

source:
  path: ../../data/ml-latest-small/ratings.csv

prepare: {min_user_events: 20}
model: {type: svd}
k: 10
rules: {fallback: none}

# The paper names no split and no rule for the long tail, so these two are our reading.
split: {method: random, fraction: 0.2}
popularity:
  head_by: events
  head_share: 0.5
  popcount: {weight: value, recency: linear}   # Eq. 2

compare:
  max_ndcg_loss: 0.025   # about the most that a row of the paper's tables loses
  rerank:
    - {type: fair, p: [0.25, 0.3, 0.35, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95]}
    - type: eqnet
      signal: [pagerank, popcount]
      lambda: &lambdas [5000, 2000, 1000, 500, 200, 100, 50, 30, 20, 10]
    # EQNet can change which ten items are shown only if FA*IR passes on more than ten.
    - - {type: fair, p: 0.5, keep: 50}
      - {type: eqnet, signal: [pagerank, popcount], lambda: *lambdas}
