# One image for Airflow, MLflow and Spark, so that drivers and executors run the same code.
FROM python:3.11-slim-bookworm

# Spark's scripts need ps, and the health checks need curl.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl openjdk-17-jre-headless procps \
    && rm -rf /var/lib/apt/lists/*

COPY constraints.txt pyproject.toml README.md LICENSE /usr/src/evenhand/
COPY jobs /usr/src/evenhand/jobs
RUN pip install --no-cache-dir --constraint /usr/src/evenhand/constraints.txt \
    "/usr/src/evenhand[delta,redis,ui]"

# All of them, since the user cannot add one to this folder later.
ENV EVENHAND_JARS=/opt/evenhand/jars
RUN python -c "from evenhand.spark import installation, jars; jars.jars_for(installation.spark_in_use().jars)"

COPY dags /opt/evenhand/dags
COPY plugins /opt/evenhand/plugins
COPY docker/init-airflow.sh /opt/evenhand/docker/

# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --create-home --uid 10001 evenhand \
    && install -d -o evenhand -g evenhand /state/airflow /state/evenhand /state/mlflow
USER 10001
WORKDIR /home/evenhand

# Importing Evenhand sets these, but the MLflow server never imports it.
ENV DO_NOT_TRACK=1 MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI=""
ENV EVENHAND_HOME=/state/evenhand
CMD ["evenhand", "--help"]
