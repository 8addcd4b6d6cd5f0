"""What every other package stands on: errors, places, secrets, settings and templates."""
