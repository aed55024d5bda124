"""What every package needs: the base of records, the user's errors, files."""
