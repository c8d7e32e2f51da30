"""`attnpin tune`: a model's shapes, a trial for each, and the search among a trial's tiles."""
