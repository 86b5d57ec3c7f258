//! `/jobs`: batch evaluation that outlives the request, and the server.

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, Request};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use flashpan_eval::{JobOptions, Record, Rejection, Summary, parse_ks};
use flashpan_types::policy::{InvalidRequest, quote};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::error::ApiError;
use super::execute::{NDJSON, wants_stream};
use super::job::{Job, MAX_PAGE};
use super::receipts::Id;
use super::{Caller, ErrorBody, body};

const MAX_KEY: usize = 255;

/// One line of the body. Options come first, and a problem before its samples.
#[derive(Debug, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum JobLine<'a> {
    Options(&'a JobOptions),
    #[schema(value_type = Object)]
    Problem(()),
    #[schema(value_type = Object)]
    Sample(()),
}

#[derive(Debug, Serialize, ToSchema)]
pub struct JobStatus {
    #[serde(flatten)]
    record: Record,
    /// Once it has ended
    #[schema(required)]
    summary: Option<Summary>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct JobList {
    jobs: Vec<Record>,
    /// Pass it as `before` for the next page; null on the last
    #[schema(required)]
    next: Option<String>,
}

#[derive(Debug, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Scoring {
    /// For pass@k (default `1,10,100`)
    k: Option<String>,
}

#[derive(Debug, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Listing {
    /// Only jobs older than this one
    before: Option<String>,
    /// From 1 to 1000 (default 100)
    limit: Option<usize>,
}

#[derive(Debug, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// The first `sample_index` (default 0)
    from: Option<u32>,
    /// From 1 to 1000 (default 100); a stream has no limit
    limit: Option<usize>,
}

impl From<Rejection> for ApiError {
    fn from(rejection: Rejection) -> ApiError {
        let (status, code) = match rejection {
            Rejection::Refused(error) => return error.into(),
            Rejection::Full(_) => (StatusCode::TOO_MANY_REQUESTS, "overloaded"),
            Rejection::Conflict(_) => (StatusCode::CONFLICT, "idempotency_conflict"),
            Rejection::Unreached(_) => (StatusCode::SERVICE_UNAVAILABLE, "cluster_unavailable"),
            Rejection::Unstored(_) => {
                tracing::error!("{rejection}");
                (StatusCode::INTERNAL_SERVER_ERROR, "store_failed")
            }
        };
        ApiError::new(status, code, rejection.to_string())
    }
}

fn asked<T>(query: Result<Query<T>, QueryRejection>) -> Result<T, InvalidRequest> {
    query
        .map(|Query(query)| query)
        .map_err(|error| InvalidRequest::new("invalid_query", body::shorten(&error.body_text())))
}

fn page_size(limit: Option<usize>) -> Result<usize, InvalidRequest> {
    let limit = Some(limit.unwrap_or(100)).filter(|limit| (1..=MAX_PAGE).contains(limit));
    limit.ok_or_else(|| InvalidRequest::new("invalid_query", format!("`limit` must be from 1 to {MAX_PAGE}")))
}

async fn find(caller: &Caller, id: Id) -> Result<Job, ApiError> {
    let id = id.map(|Path(id)| id).unwrap_or_default();
    let message = format!("there is no job {}; GET /jobs lists them, and old ones are removed", quote(&id));
    Job::find(caller, &id)
        .await?
        .ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, "job_not_found", message))
}

async fn describe(job: &Job, k: Option<&str>) -> Result<Json<JobStatus>, ApiError> {
    let (record, ks) = (job.record(), parse_ks(k.unwrap_or("1,10,100"))?);
    let summary =
        if record.state == flashpan_eval::State::Running { None } else { Some(job.summary(&ks).await?) };
    Ok(Json(JobStatus { record, summary }))
}

/// Starts a job
///
/// The body is JSON Lines, optionally compressed. Nothing runs unless every line is good.
#[utoipa::path(post, path = "/jobs", tag = "jobs", request_body(content = JobLine, content_type = "application/x-ndjson"),
    params(("Idempotency-Key" = Option<String>, Header, description = "The same key and body give the same job")), responses(
    (status = 201, description = "It is stored, and has started", body = JobStatus),
    (status = 200, description = "It had been sent before", body = JobStatus),
    (status = 400, description = "A line is not valid", body = ErrorBody),
    (status = 401, description = "The key is missing or wrong", body = ErrorBody),
    (status = 403, description = "It exceeds a ceiling, or its tier is weaker than the server allows", body = ErrorBody),
    (status = 409, description = "The Idempotency-Key belongs to another body", body = ErrorBody),
    (status = 429, description = "The server has too many jobs", body = ErrorBody),
    (status = 503, description = "An image that it needs is missing", body = ErrorBody),
))]
pub(super) async fn submit(caller: Caller, request: Request) -> Result<Response, ApiError> {
    let token = request.headers().get("idempotency-key").map(|value| value.to_str().map(String::from).ok());
    let body = body::Blocking::new(request);
    let token = token.map(|token| token.filter(|token| (1..=MAX_KEY).contains(&token.len())));
    let unfit = || {
        InvalidRequest::new(
            "invalid_field",
            format!("an Idempotency-Key must be 1 to {MAX_KEY} ASCII characters"),
        )
    };
    let (job, is_new) =
        Job::submit(&caller, body, token.map(|token| token.ok_or_else(unfit)).transpose()?).await?;
    let place = [(header::LOCATION, format!("/jobs/{}", job.record().id))];
    Ok((if is_new { StatusCode::CREATED } else { StatusCode::OK }, place, describe(&job, None).await?)
        .into_response())
}

/// Lists jobs, the newest first
#[utoipa::path(get, path = "/jobs", tag = "jobs", params(Listing), responses(
    (status = 200, description = "One page", body = JobList),
    (status = 400, description = "The query is not valid", body = ErrorBody),
    (status = 401, description = "The key is missing or wrong", body = ErrorBody),
))]
pub(super) async fn list(
    caller: Caller,
    query: Result<Query<Listing>, QueryRejection>,
) -> Result<Json<JobList>, ApiError> {
    let Listing { before, limit } = asked(query)?;
    let most = page_size(limit)?;
    let mut jobs = Job::list(&caller, before.as_deref(), most + 1).await?;
    let next = (jobs.len() > most).then(|| jobs[most - 1].id.clone());
    jobs.truncate(most);
    Ok(Json(JobList { jobs, next }))
}

/// Returns a job's progress, and its scores once it has ended
#[utoipa::path(get, path = "/jobs/{id}", tag = "jobs", params(("id" = String, Path), Scoring), responses(
    (status = 200, description = "The job", body = JobStatus),
    (status = 400, description = "The query is not valid", body = ErrorBody),
    (status = 401, description = "The key is missing or wrong", body = ErrorBody),
    (status = 404, description = "There is no such job", body = ErrorBody),
))]
pub(super) async fn status(
    caller: Caller,
    id: Id,
    query: Result<Query<Scoring>, QueryRejection>,
) -> Result<Json<JobStatus>, ApiError> {
    describe(&find(&caller, id).await?, asked(query)?.k.as_deref()).await
}

/// Stops a job, and keeps the results that it has
#[utoipa::path(post, path = "/jobs/{id}/cancel", tag = "jobs", params(("id" = String, Path)), responses(
    (status = 200, description = "It has ended, now or before", body = JobStatus),
    (status = 401, description = "The key is missing or wrong", body = ErrorBody),
    (status = 404, description = "There is no such job", body = ErrorBody),
))]
pub(super) async fn cancel(caller: Caller, id: Id) -> Result<Json<JobStatus>, ApiError> {
    describe(&find(&caller, id).await?.cancel().await?, None).await
}

/// Stops a job, and removes it with its results
#[utoipa::path(delete, path = "/jobs/{id}", tag = "jobs", params(("id" = String, Path)), responses(
    (status = 204, description = "It is gone"),
    (status = 401, description = "The key is missing or wrong", body = ErrorBody),
    (status = 404, description = "There is no such job", body = ErrorBody),
))]
pub(super) async fn delete(caller: Caller, id: Id) -> Result<StatusCode, ApiError> {
    Ok(find(&caller, id).await?.delete(&caller).await.map(|()| StatusCode::NO_CONTENT)?)
}

/// Returns results in input order
///
/// A page is `{"results": [...], "next": N}`, where `next` is null once no more can come. With
/// `Accept: application/x-ndjson`, each row is a line, and the stream ends when the job does.
#[utoipa::path(get, path = "/jobs/{id}/results", tag = "jobs", params(("id" = String, Path), Paging), responses(
    (status = 200, description = "Each sample's row, with its verdict", content((Object = "application/json"), (Object = "application/x-ndjson"))),
    (status = 400, description = "The query is not valid", body = ErrorBody),
    (status = 401, description = "The key is missing or wrong", body = ErrorBody),
    (status = 404, description = "There is no such job", body = ErrorBody),
))]
pub(super) async fn results(
    caller: Caller,
    id: Id,
    headers: HeaderMap,
    query: Result<Query<Paging>, QueryRejection>,
) -> Result<Response, ApiError> {
    let (job, Paging { from, limit }) = (find(&caller, id).await?, asked(query)?);
    let (from, most) = (from.unwrap_or(0).into(), page_size(limit)?);
    if wants_stream(&headers) {
        return Ok(([(header::CONTENT_TYPE, NDJSON)], job.stream(from)?).into_response());
    }
    let (page, next) = job.page(from, most).await?;
    let rows: Vec<_> = page.iter().map(|(_, row)| row.to_string()).collect();
    let text = format!(r#"{{"results": [{}], "next": {}}}"#, rows.join(", "), serde_json::json!(next));
    Ok(([(header::CONTENT_TYPE, "application/json")], text).into_response())
}
