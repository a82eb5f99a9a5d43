"""What both packages need: files, field names and the spelling of groups."""
