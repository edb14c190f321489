"""Posts results to GitHub as a comment, a check run or a status, and runs the action's steps."""
