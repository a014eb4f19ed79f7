# Airflow, PostgreSQL, MLflow and a Spark cluster on one host. See docs/guides/deployment.md.
name: evenhand

x-image: &image
  image: evenhand:local
  pull_policy: never
  init: true
  restart: unless-stopped

x-check: &check
  interval: 15s
  timeout: 30s
  retries: 5
  start_period: 3m

x-airflow-environment: &airflow-environment
  AIRFLOW_HOME: /state/airflow
  AIRFLOW__API__BASE_URL: http://127.0.0.1:8080
  AIRFLOW__CORE__DAGS_FOLDER: /opt/evenhand/dags
  AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://airflow-api:8080/execution/
  AIRFLOW__CORE__LOAD_EXAMPLES: "false"
  AIRFLOW__CORE__PARALLELISM: "2"
  AIRFLOW__CORE__PLUGINS_FOLDER: /opt/evenhand/plugins
  AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE: /state/airflow/passwords.json
  AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql+psycopg://evenhand@postgres:5432/airflow
  AIRFLOW__DATABASE__SQL_ALCHEMY_CONN_ASYNC: postgresql+psycopg://evenhand@postgres:5432/airflow
  AIRFLOW_CONN_SPARK_DEFAULT: '{"conn_type": "spark", "host": "spark://spark-master:7077"}'
  EVENHAND_CONF: /opt/evenhand/conf
  EVENHAND_HOME: /state/evenhand
  EVENHAND_MLFLOW_URL: http://127.0.0.1:5000
  EVENHAND_POSTGRES_URL: postgresql://evenhand@postgres:5432/lists
  EVENHAND_SPARK_MASTER: spark://spark-master:7077
  MLFLOW_TRACKING_URI: http://mlflow:5000
  PGPASSWORD: &postgres-password ${POSTGRES_PASSWORD:?set it in docker/.env}

x-airflow: &airflow
  <<: *image
  environment: *airflow-environment
  volumes:
    - airflow:/state/airflow
    - evenhand:/state/evenhand
    - ${EVENHAND_CONF:-../conf}:/opt/evenhand/conf:ro
    - ${EVENHAND_DATA:-../data}:/opt/evenhand/data:ro
  depends_on:
    airflow-init: {condition: service_completed_successfully}

services:
  postgres:
    image: postgres:15-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_USER: evenhand
      POSTGRES_PASSWORD: *postgres-password
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    ports: ["127.0.0.1:5432:5432"]
    healthcheck:
      <<: *check
      # Over TCP, which opens only once the databases have been made.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, evenhand]

  mlflow:
    <<: *image
    # A newer image may bring a newer MLflow, which refuses tables that were not upgraded.
    command: >-
      sh -c 'mlflow db upgrade $$MLFLOW_BACKEND_STORE_URI &&
      exec mlflow server --host 0.0.0.0 --port 5000 --workers 2 --artifacts-destination /state/mlflow
      --allowed-hosts mlflow:5000,127.0.0.1:*,localhost:*'
    environment:
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg://evenhand@postgres:5432/mlflow
      MLFLOW_ENABLE_AI_GATEWAY: "false"
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
      PGPASSWORD: *postgres-password
    volumes: ["mlflow:/state/mlflow"]
    ports: ["127.0.0.1:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *check
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:5000/health"]

  spark-master:
    <<: *image
    command: >-
      spark-class org.apache.spark.deploy.master.Master
      --host spark-master --port 7077 --webui-port 8081
    hostname: spark-master
    environment:
      # Without a cap one task takes every core, and train and popularity cannot run side by side.
      SPARK_MASTER_OPTS: >-
        -Dspark.master.rest.enabled=false -Dspark.ui.killEnabled=false
        -Dspark.deploy.defaultCores=${SPARK_WORKER_CORES:-2}
    ports: ["127.0.0.1:8081:8081"]
    healthcheck:
      <<: *check
      test: [CMD, curl, --fail, --silent, "http://spark-master:8081/json/"]

  spark-worker:
    <<: *image
    command: >-
      spark-class org.apache.spark.deploy.worker.Worker
      --webui-port 8082 --work-dir /tmp/spark-work spark://spark-master:7077
    environment:
      SPARK_WORKER_CORES: ${SPARK_WORKER_CORES:-2}
      SPARK_WORKER_MEMORY: ${SPARK_WORKER_MEMORY:-4g}
      SPARK_WORKER_OPTS: -Dspark.worker.cleanup.enabled=true
    # Executors read a Delta or Iceberg table themselves.
    volumes:
      - evenhand:/state/evenhand
      - ${EVENHAND_CONF:-../conf}:/opt/evenhand/conf:ro
      - ${EVENHAND_DATA:-../data}:/opt/evenhand/data:ro
    deploy: {replicas: 2}
    depends_on:
      spark-master: {condition: service_healthy}
    healthcheck:
      <<: *check
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8082/json/"]

  airflow-init:
    <<: *airflow
    build: {context: .., dockerfile: docker/Dockerfile}
    command: sh /opt/evenhand/docker/init-airflow.sh
    restart: "no"
    environment:
      <<: *airflow-environment
      AIRFLOW_PASSWORD: ${AIRFLOW_PASSWORD:?set it in docker/.env}
    depends_on:
      postgres: {condition: service_healthy}

  airflow-api:
    <<: *airflow
    command: airflow api-server --host 0.0.0.0 --port 8080
    ports: ["127.0.0.1:8080:8080"]
    healthcheck:
      <<: *check
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8080/api/v2/version"]

  airflow-dag-processor:
    <<: *airflow
    command: airflow dag-processor
    healthcheck:
      <<: *check
      test: [CMD, airflow, jobs, check, --job-type, DagProcessorJob, --local]
      interval: 1m

  # Tasks and their Spark drivers run here. Executors call back to this host name.
  airflow-scheduler:
    <<: *airflow
    command: airflow scheduler --skip-serve-logs
    hostname: airflow-scheduler
    depends_on:
      airflow-api: {condition: service_healthy}
      mlflow: {condition: service_healthy}
      spark-worker: {condition: service_healthy}
    healthcheck:
      <<: *check
      test: [CMD, airflow, jobs, check, --job-type, SchedulerJob, --local]
      interval: 1m

volumes:
  airflow:
  evenhand:
  mlflow:
  postgres:
