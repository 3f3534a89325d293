"""A folder for deployment that holds a model, its certificate and a signature, and the auditor's check of it."""
