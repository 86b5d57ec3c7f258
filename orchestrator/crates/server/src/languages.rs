//! `GET /languages`: the languages that this server can run.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::routing::get;
use flashpan_runtime::{Readiness, Toolchain, Toolchains};
use serde::Serialize;
use utoipa::ToSchema;

use crate::error::ErrorBody;
use crate::route::Route;

// `LanguageList` is the answer to `GET /languages`.
#[derive(Debug, Serialize, ToSchema)]
pub struct LanguageList {
    languages: Vec<LanguageEntry>,
}

#[derive(Debug, Serialize, ToSchema)]
struct LanguageEntry {
    name: String,
    aliases: Vec<String>,
    /// As the toolchain itself gives it; null until `state` is `ready`
    #[schema(required)]
    version: Option<String>,
    state: Readiness,
    /// Used when a request names none
    image: String,
    /// Where the code is written
    file: String,
    compiled: bool,
}

/// Returns the route that lists the languages.
pub fn routes(toolchains: Toolchains) -> Vec<Route> {
    vec![Route::new("/languages", get(languages).with_state(Arc::new(toolchains)))]
}

/// Lists the languages, with their versions on the server's tier
#[utoipa::path(get, path = "/languages", tag = "run", responses(
    (status = 200, description = "By name", body = LanguageList),
    (status = 401, description = "The key is missing or wrong", body = ErrorBody),
))]
pub async fn languages(State(toolchains): State<Arc<Toolchains>>) -> Json<LanguageList> {
    let describe = |Toolchain { language, readiness, version }| LanguageEntry {
        name: language.name.clone(),
        aliases: language.aliases.clone(),
        version,
        state: readiness,
        image: language.image.clone(),
        file: language.class_placeholders(b"").fill(&language.file),
        compiled: language.compile.is_some(),
    };
    Json(LanguageList { languages: toolchains.list().await.into_iter().map(describe).collect() })
}
