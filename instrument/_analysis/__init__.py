"""From records to summaries. Every view reads these, so they all agree."""
