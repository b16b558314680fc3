"""Where plans and timings are kept. `cache_key` says what a plan is stored under, and `cache_miss` why none served.

A user's cache (`local`) and a team's store (`team`) are both a `PlanStore`, with one `schema`, one way to keep
`measurements` and one rule of `eviction`. They differ in where the plans and pins lie. A user's are files
(`plan_cache`, `pins`), so that a warm start opens no database. A team's are rows, with their history and `usage`.
Both keep an `inventory`, which tells people what each plan is.
"""
