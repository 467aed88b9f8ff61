"""All that runs inside a stage actor. Nothing here imports `strata`."""
