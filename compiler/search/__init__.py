"""The search for the cheapest plan: saturation, candidates, selection and measurement."""
