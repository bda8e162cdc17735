"""The families of `transformers` models that tfmp can express. Importing and exporting both go by these."""

from tfmp.huggingface.family import Family
from tfmp.huggingface.marian import Marian
from tfmp.huggingface.t5 import T5

FAMILIES: dict[str, Family] = {family.model_type: family for family in (Marian(), T5())}
