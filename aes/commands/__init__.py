"""What each command does, apart from its flags (`cli`) and its output (`report`)."""
