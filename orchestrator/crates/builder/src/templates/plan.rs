//! What a build is asked to do. All of it is checked before any of it is done.

use std::sync::Arc;

use flashpan_types::policy::{InvalidRequest, null_as_default, quote};
use serde::Deserialize;
use utoipa::ToSchema;

use super::uploads::Upload;
use crate::steps::parse_mode;

const MAX_STEPS: usize = 1000;
/// With the shell's own words it must fit a frame and one argument.
const MAX_STEP_BYTES: usize = 100 << 10;
/// Of all steps together, since a plan waits in memory.
const MAX_BYTES: usize = 4 << 20;
const MAX_START_BYTES: usize = 16 << 10;

/// Newer clients may send more fields, which are ignored.
#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct RequestedPlan {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<RequestedLogin>,
    /// Use no cached step
    force: Option<bool>,
    #[serde(default, deserialize_with = "null_as_default")]
    steps: Vec<RequestedStep>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
struct RequestedLogin {
    /// `registry` or `gcp`
    r#type: String,
    username: String,
    password: String,
    service_account_json: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct RequestedStep {
    /// `COPY`, `RUN`, `ENV`, `WORKDIR` or `USER`
    r#type: String,
    #[serde(default, deserialize_with = "null_as_default")]
    args: Vec<String>,
    files_hash: Option<String>,
    /// Use no cached step from here on
    force: Option<bool>,
}

impl std::fmt::Debug for RequestedPlan {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("RequestedPlan").finish_non_exhaustive()
    }
}

/// It has no `Debug`, so that a password cannot reach a log.
pub(super) struct Plan {
    pub base: Base,
    pub force: bool,
    pub steps: Vec<Step>,
    pub start: Option<String>,
    pub ready: Option<String>,
}

pub(super) enum Base {
    /// With a user and a password for its registry.
    Image(String, Option<(String, String)>),
    Template(String),
}

pub(super) struct Step {
    /// For the build's log.
    pub text: String,
    pub force: bool,
    pub action: Action,
}

pub(super) enum Action {
    Run {
        command: String,
        user: Option<String>,
    },
    Copy {
        upload: Arc<Upload>,
        source: String,
        destination: String,
        owner: Option<String>,
        mode: Option<u32>,
    },
    Env(Vec<(String, String)>),
    Workdir(String),
    User(String),
}

fn invalid(message: impl Into<String>) -> InvalidRequest {
    InvalidRequest::new("invalid_template", message)
}

fn given(text: Option<&String>) -> Option<String> {
    text.filter(|text| !text.is_empty()).cloned()
}

impl Plan {
    /// `upload` finds an archive by its hash.
    pub fn new(
        asked: RequestedPlan,
        upload: impl Fn(&str) -> Option<Arc<Upload>>,
    ) -> Result<Plan, InvalidRequest> {
        let login = asked.from_image_registry.map(RequestedLogin::read).transpose()?;
        // A client that was given a Dockerfile after a template sends both.
        let base = match (given(asked.from_image.as_ref()), given(asked.from_template.as_ref())) {
            (Some(image), _) => Base::Image(image, login),
            (None, Some(template)) => Base::Template(template),
            (None, None) => return Err(invalid("the build has no base; give `fromImage` or `fromTemplate`")),
        };
        let (Base::Image(name, _) | Base::Template(name)) = &base;
        if name.len() > 512 {
            return Err(invalid(format!("the base {} is too long to be a name", quote(name))));
        }
        let bytes: usize = asked.steps.iter().map(RequestedStep::bytes).sum();
        if asked.steps.len() > MAX_STEPS || bytes > MAX_BYTES {
            return Err(invalid(format!(
                "a build may have {MAX_STEPS} steps, of {} MiB in all; put some in a script",
                MAX_BYTES >> 20
            )));
        }
        let (start, ready) = (given(asked.start_cmd.as_ref()), given(asked.ready_cmd.as_ref()));
        if start.iter().chain(&ready).any(|command| command.len() > MAX_START_BYTES || command.contains('\0'))
        {
            return Err(invalid(
                "`startCmd` and `readyCmd` may have 16 KiB and no NUL byte; copy in a script",
            ));
        }
        let read = |(number, step): (usize, &RequestedStep)| {
            let action =
                step.read(&upload).map_err(|problem| invalid(format!("step {number}: {problem}")))?;
            let words = match &action {
                Action::Run { command, .. } => command.clone(),
                _ => step.args.join(" "),
            };
            let text = format!("{} {}", step.r#type.to_uppercase(), words.trim_end());
            Ok(Step { text: text.chars().take(200).collect(), force: step.force == Some(true), action })
        };
        let steps = (1..).zip(&asked.steps).map(read).collect::<Result<_, InvalidRequest>>()?;
        Ok(Plan { base, force: asked.force == Some(true), steps, start, ready })
    }
}

impl RequestedLogin {
    fn read(self) -> Result<(String, String), InvalidRequest> {
        match self.r#type.as_str() {
            _ if self.username.len() + self.password.len() + self.service_account_json.len() > 16 << 10 => {
                Err(invalid("`fromImageRegistry` exceeds 16 KiB"))
            }
            "registry" => Ok((self.username, self.password)),
            "gcp" => Ok(("_json_key".into(), self.service_account_json)),
            other => Err(invalid(format!(
                "a `fromImageRegistry` of type {} is not supported; give a user and a password, which for AWS are \
                 `AWS` and what `aws ecr get-login-password` prints",
                quote(other)
            ))),
        }
    }
}

impl RequestedStep {
    fn bytes(&self) -> usize {
        self.args.iter().map(|arg| arg.len() + size_of::<String>()).sum()
    }

    fn read(&self, upload: impl Fn(&str) -> Option<Arc<Upload>>) -> Result<Action, String> {
        if self.bytes() > MAX_STEP_BYTES || self.args.iter().any(|arg| arg.contains('\0')) {
            return Err(format!(
                "it has a NUL byte or exceeds {} KiB; copy in a file instead",
                MAX_STEP_BYTES >> 10
            ));
        }
        let optional = |index| given(self.args.get(index));
        let required = |index, what| optional(index).ok_or_else(|| format!("`args[{index}]` must be {what}"));
        Ok(match self.r#type.to_uppercase().as_str() {
            "RUN" => Action::Run { command: required(0, "a command")?, user: optional(1) },
            "COPY" => Action::Copy {
                source: required(0, "a source")?,
                destination: required(1, "a destination")?,
                owner: optional(2),
                mode: optional(3).map(|text| parse_mode(&text).ok_or("its mode must be octal, such as 0755")).transpose()?,
                upload: self.files_hash.as_deref().and_then(upload).ok_or(
                    "no archive has its `filesHash`; upload one to the URL that GET /templates/{id}/files/{hash} gives",
                )?,
            },
            "ENV" => {
                let pair = |pair: &[String]| match pair {
                    [name, value] if !name.is_empty() && !name.contains('=') => Ok((name.clone(), value.clone())),
                    _ => Err("`args` must be names without `=`, each followed by its value"),
                };
                Action::Env(self.args.chunks(2).map(pair).collect::<Result<_, _>>()?)
            }
            "WORKDIR" => Action::Workdir(required(0, "a directory")?),
            "USER" => Action::User(required(0, "a user")?),
            _ => return Err(format!("{} is no type of step; use COPY, RUN, ENV, WORKDIR or USER", quote(&self.r#type))),
        })
    }
}
