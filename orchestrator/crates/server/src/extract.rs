//! Extractors for paths and queries that leave the choice of error to the handler.

use std::convert::Infallible;

use axum::extract::rejection::QueryRejection;
use axum::extract::{FromRequestParts, Path, Query};
use axum::http::request::Parts;
use flashpan_types::policy::InvalidRequest;
use serde::de::DeserializeOwned;

use crate::body::shorten;

/// `PathParams` holds a route's path parameters. They are empty if the path is not UTF-8, and so name nothing.
#[derive(Debug)]
pub struct PathParams<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned + Default + Send> FromRequestParts<S> for PathParams<T> {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Infallible> {
        let path = Path::<T>::from_request_parts(parts, state).await;
        Ok(PathParams(path.map(|Path(params)| params).unwrap_or_default()))
    }
}

/// A `QueryResult` is a query string that may have failed to parse.
pub type QueryResult<T> = Result<Query<T>, QueryRejection>;

/// Returns the parsed query, or an error that says what is wrong with it.
pub fn valid_query<T>(query: QueryResult<T>) -> Result<T, InvalidRequest> {
    match query {
        Ok(Query(query)) => Ok(query),
        Err(error) => Err(InvalidRequest::new("invalid_query", shorten(&error.body_text()))),
    }
}
