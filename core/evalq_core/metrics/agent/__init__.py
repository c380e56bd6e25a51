"""Free metrics of what an agent did."""
