"""`casm import mlflow`: runs, artifacts and registered models, read through MLflow's client."""
