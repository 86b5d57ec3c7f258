//! `GET /languages`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use flashpan_runtime::Readiness;
use serde::Serialize;
use utoipa::ToSchema;

use super::{App, ErrorBody};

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

/// Lists the languages, with their versions on the server's tier
#[utoipa::path(get, path = "/languages", tag = "run", responses(
    (status = 200, description = "By name", body = LanguageList),
    (status = 401, description = "The key is missing or wrong", body = ErrorBody),
))]
pub(super) async fn languages(State(app): State<Arc<App>>) -> Json<LanguageList> {
    let entries = app.toolchains.list().await.into_iter().map(
        |flashpan_runtime::Toolchain { language, readiness: state, version }| LanguageEntry {
            name: language.name.clone(),
            aliases: language.aliases.clone(),
            version,
            state,
            image: language.image.clone(),
            file: language.names(b"").fill(&language.file),
            compiled: language.compile.is_some(),
        },
    );
    Json(LanguageList { languages: entries.collect() })
}
