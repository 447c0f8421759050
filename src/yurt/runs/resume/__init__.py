"""What stands of an earlier run or attempt, and how to undo the rest."""
