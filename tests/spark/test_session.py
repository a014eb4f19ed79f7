import os
import subprocess
import sys
from pathlib import Path

import pyspark


def test_a_process_that_spark_starts_imports_pyspark_from_its_folder_and_not_from_the_zip():
    folder = Path(pyspark.__file__).parent
    code = (
        "from evenhand.spark.unzipped import import_pyspark; import_pyspark();"
        "import pyspark.sql; print(pyspark.sql.__file__)"
    )
    environment = os.environ | {"PYTHONPATH": str(folder / "python" / "lib" / "pyspark.zip")}
    found = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert Path(found.strip()) == folder / "sql" / "__init__.py"
