"""What the ops share: backend choice, argument checks, registration and launching."""
