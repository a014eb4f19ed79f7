# Ten films for each user, from a MovieLens download unpacked into data/.
name: films

source:
  path: ../data/ml-latest-small/ratings.csv   # u.data and ratings.dat work too

items:
  path: ../data/ml-latest-small/movies.csv
  columns: {item: movieId, title: title, category: genres}

# Most people rate in one sitting, so a split by time would leave almost no returning users.
split: {method: last_per_user}

# `svd` predicts ratings well but ranks worse than plain popularity. See benchmarks/eqnet-paper.md.
model: {type: als}

rerank:
  - {type: eqnet, signal: pagerank, lambda: 20}   # a smaller lambda is stronger
  - {type: fair, p: 0.3}                          # last, so that its guarantee holds

# The files never change, so Airflow runs this only when asked.
schedule: {cron: null}
