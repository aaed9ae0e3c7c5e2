"""DataSynthesizer's independent mode at epsilon 1, on the regions of `records.csv`.

Its noise is for replacing a record, so check it with `--adjacency replace-one`.
"""

import json
import secrets
import tempfile
from pathlib import Path

from DataSynthesizer.DataDescriber import DataDescriber
from DataSynthesizer.DataGenerator import DataGenerator

REGIONS = ["east", "north", "south", "west"]


def synthetic_own_domain(table, domain=None):
    with tempfile.TemporaryDirectory() as folder:
        records, values, description = (str(Path(folder, name)) for name in "abc")
        table[["region"]].to_csv(records, index=False)
        Path(values).write_text(json.dumps({"region": domain} if domain else {}))
        describer, generator = DataDescriber(), DataGenerator()
        describer.describe_dataset_in_independent_attribute_mode(
            records,
            epsilon=1,
            attribute_to_datatype={"region": "String"},
            attribute_to_is_categorical={"region": True},
            attribute_to_is_candidate_key={"region": False},
            categorical_attribute_domain_file=values,
            seed=secrets.randbits(32),
        )
        describer.save_dataset_description_to_file(description)
        generator.generate_dataset_in_independent_mode(2000, description, secrets.randbits(32))
    return generator.synthetic_dataset


def synthetic(table):
    return synthetic_own_domain(table, REGIONS)
