"""The Prometheus metrics of a server."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from h3_studio.service.generation import GenerationService
from h3_studio.service.jobs import Job, JobStatus

_SECONDS_BUCKETS = (1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600)


def create_metrics_registry(service: GenerationService) -> CollectorRegistry:
    registry = CollectorRegistry()
    jobs = service.jobs
    ProcessCollector(registry=registry)
    for name, description, get_value in (
        ("h3_jobs_queued", "Jobs that wait for a worker.", jobs.count_queued_jobs),
        ("h3_jobs_running", "Jobs that have started.", jobs.count_running_jobs),
        ("h3_workers", "Workers that have the model loaded.", service.executor.count_live_workers),
        ("h3_stored_bytes", "The size of all uploads and results.", service.file_store.get_total_bytes),
    ):
        Gauge(name, description, registry=registry).set_function(get_value)
    finished = Counter("h3_jobs_finished", "Jobs by outcome.", ["status"], registry=registry)
    for status in (JobStatus.COMPLETED, JobStatus.FAILED, JobStatus.CANCELLED):
        finished.labels(status)
    queue_seconds = Histogram("h3_job_queue_seconds", "Time in the queue.", registry=registry, buckets=_SECONDS_BUCKETS)
    run_seconds = Histogram("h3_job_run_seconds", "Time after the queue.", registry=registry, buckets=_SECONDS_BUCKETS)

    def record_job(job: Job) -> None:
        finished.labels(job.status).inc()
        if job.started_at is not None and job.finished_at is not None:
            queue_seconds.observe(job.started_at - job.created_at)
            run_seconds.observe(job.finished_at - job.started_at)

    jobs.finish_listeners.append(record_job)
    return registry
