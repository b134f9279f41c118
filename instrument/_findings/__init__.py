"""What a report says, in words and in order of importance. `_analysis` supplies the figures, and `_views` draws."""
