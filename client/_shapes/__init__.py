"""The shape environment, through which every front end names sizes."""
