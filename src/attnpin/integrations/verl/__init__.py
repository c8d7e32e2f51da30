"""With ATTNPIN_VERL=1, verl's own `main_ppo` samples and trains exactly. Nothing here is called.

`plugin` checks the `settings` and names our `trainer`. That starts our `workers`, which hold the
`policy` and the `critic`, and our `server`, whose vLLM workers have the `extension`.
"""
