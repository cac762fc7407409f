"""What our models need of a database."""

# For each model with a JSONField. Without it, Django 6.1's checks connect to ask the database.
NEEDS_JSON = ["supports_json_field"]
