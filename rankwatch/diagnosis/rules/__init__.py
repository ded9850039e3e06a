"""The rules, a module for each family of causes. Each explains one process's end, or passes."""
