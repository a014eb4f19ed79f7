# Five places for each person, from a log of check-ins. See docs/guides/lists.md.
name: checkins

source:
  path: ../data/checkins/checkins.csv   # one row a visit; repeat visits are welcome
  columns: {user: user_id, item: venue_id, time: timestamp}

items:
  path: ../data/checkins/venues.csv
  # Coordinates are in degrees. For a log of several cities, add `region: city`: people then get
  # places only in the cities that they visit, and the sequential models train city by city.
  columns: {item: venue_id, lat: lat, lon: lon, category: category}

# The protocol of Sánchez, Bellogín and Boratto (2023): located places only, then users and places
# with at least five check-ins. The newest fifth of the check-ins is held out for the metrics.
prepare: {require_location: true, k_core: 5}

# Their recommended blend. PopGeoNN also serves newcomers; item neighbours reach less-known places.
model:
  type: hybrid
  models:
    - {weight: 0.2, model: {type: popgeonn, neighbours: 100, similarity: jaccard}}
    - {weight: 0.8, model: {type: item_knn, neighbours: 100, similarity: jaccard}}

# Any re-ranker works on places. Their second remedy, for a model such as `popular`, is:
#   - {type: by_model, model: {type: item_knn}, lambda: 0}
rerank: []

k: 5

rules:
  fallback: popular
  # max_distance_km: 10                 # from the midpoint of the places that a person has visited
