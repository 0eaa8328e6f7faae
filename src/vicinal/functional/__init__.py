"""The public functions. They parse arguments and call ops in the arguments' framework."""
