"""What every op needs to check its arguments: schemas, attributes, shapes and type promotion."""
