"""The names that perform.py and opening.py use, until they have moved to plan.py."""

from yurt.runs.resume.plan import AFTER_ITS_NEEDS, does_the_same, left_a_matrix
from yurt.runs.resume.plan import RunPlan as Remainder
from yurt.runs.resume.plan import plan_resume as remainder

__all__ = ["AFTER_ITS_NEEDS", "Remainder", "does_the_same", "left_a_matrix", "remainder"]
