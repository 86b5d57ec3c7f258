//! The steps that a template's build is asked to execute. Every step is checked before the first is executed.

use std::sync::Arc;

use flashpan_types::policy::{InvalidRequest, null_as_default, quote};
use serde::Deserialize;
use utoipa::ToSchema;

use super::uploads::Upload;
use crate::step_executor::parse_mode;

const MAX_STEPS: usize = 1000;
/// A step, together with the shell's own words, must fit one frame of the agent's protocol and one argument.
const MAX_STEP_BYTES: usize = 100 << 10;
/// This bounds all steps together, since a plan waits in memory.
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

/// A `BuildPlan` is a validated request for a build. It has no `Debug`, so that a password cannot reach a log.
pub(super) struct BuildPlan {
    pub base: BaseImage,
    /// If this is set, the build uses no cached step.
    pub force: bool,
    pub steps: Vec<PlanStep>,
    pub start_command: Option<String>,
    pub ready_command: Option<String>,
}

/// A `BaseImage` is the image or template that a build starts from.
pub(super) enum BaseImage {
    Image { name: String, login: Option<RegistryLogin> },
    Template(String),
}

impl BaseImage {
    /// Returns the name as the caller wrote it.
    pub fn name(&self) -> &str {
        let (BaseImage::Image { name, .. } | BaseImage::Template(name)) = self;
        name
    }
}

/// A `RegistryLogin` holds the caller's credentials for the base image's registry.
pub(super) struct RegistryLogin {
    pub username: String,
    pub password: String,
}

/// A `PlanStep` is one validated step of a plan.
pub(super) struct PlanStep {
    /// This is the step's heading in the build's log.
    pub text: String,
    /// If this is set, no cached step is used from this step on.
    pub force: bool,
    pub action: StepAction,
}

/// A `StepAction` is what a step does. Each variant is the Dockerfile instruction of the same name.
pub(super) enum StepAction {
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

fn non_empty(text: Option<&String>) -> Option<String> {
    text.filter(|text| !text.is_empty()).cloned()
}

impl BuildPlan {
    /// Validates a request. `upload` finds an archive by its hash.
    pub fn new(
        requested: RequestedPlan,
        upload: impl Fn(&str) -> Option<Arc<Upload>>,
    ) -> Result<BuildPlan, InvalidRequest> {
        let login = requested.from_image_registry.map(RequestedLogin::validate).transpose()?;
        // A client that was given a Dockerfile after a template sends both.
        let base =
            match (non_empty(requested.from_image.as_ref()), non_empty(requested.from_template.as_ref())) {
                (Some(name), _) => BaseImage::Image { name, login },
                (None, Some(template)) => BaseImage::Template(template),
                (None, None) => {
                    return Err(invalid("the build has no base; give `fromImage` or `fromTemplate`"));
                }
            };
        let name = base.name();
        if name.len() > 512 {
            return Err(invalid(format!("the base {} is too long to be a name", quote(name))));
        }
        let bytes: usize = requested.steps.iter().map(RequestedStep::bytes).sum();
        if requested.steps.len() > MAX_STEPS || bytes > MAX_BYTES {
            return Err(invalid(format!(
                "a build may have {MAX_STEPS} steps, of {} MiB in all; put some in a script",
                MAX_BYTES >> 20
            )));
        }
        let start_command = non_empty(requested.start_cmd.as_ref());
        let ready_command = non_empty(requested.ready_cmd.as_ref());
        if start_command
            .iter()
            .chain(&ready_command)
            .any(|command| command.len() > MAX_START_BYTES || command.contains('\0'))
        {
            return Err(invalid(
                "`startCmd` and `readyCmd` may have 16 KiB and no NUL byte; copy in a script",
            ));
        }
        let plan_step = |(number, step): (usize, &RequestedStep)| {
            let action =
                step.validate(&upload).map_err(|problem| invalid(format!("step {number}: {problem}")))?;
            let words = match &action {
                StepAction::Run { command, .. } => command.clone(),
                _ => step.args.join(" "),
            };
            let text = format!("{} {}", step.r#type.to_uppercase(), words.trim_end());
            Ok(PlanStep { text: text.chars().take(200).collect(), force: step.force == Some(true), action })
        };
        let steps = (1..).zip(&requested.steps).map(plan_step).collect::<Result<_, InvalidRequest>>()?;
        Ok(BuildPlan { base, force: requested.force == Some(true), steps, start_command, ready_command })
    }
}

impl RequestedLogin {
    fn validate(self) -> Result<RegistryLogin, InvalidRequest> {
        match self.r#type.as_str() {
            _ if self.username.len() + self.password.len() + self.service_account_json.len() > 16 << 10 => {
                Err(invalid("`fromImageRegistry` exceeds 16 KiB"))
            }
            "registry" => Ok(RegistryLogin { username: self.username, password: self.password }),
            "gcp" => Ok(RegistryLogin { username: "_json_key".into(), password: self.service_account_json }),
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

    fn validate(&self, upload: impl Fn(&str) -> Option<Arc<Upload>>) -> Result<StepAction, String> {
        if self.bytes() > MAX_STEP_BYTES || self.args.iter().any(|arg| arg.contains('\0')) {
            return Err(format!(
                "it has a NUL byte or exceeds {} KiB; copy in a file instead",
                MAX_STEP_BYTES >> 10
            ));
        }
        let optional = |index| non_empty(self.args.get(index));
        let required = |index, what| optional(index).ok_or_else(|| format!("`args[{index}]` must be {what}"));
        Ok(match self.r#type.to_uppercase().as_str() {
            "RUN" => StepAction::Run { command: required(0, "a command")?, user: optional(1) },
            "COPY" => StepAction::Copy {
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
                StepAction::Env(self.args.chunks(2).map(pair).collect::<Result<_, _>>()?)
            }
            "WORKDIR" => StepAction::Workdir(required(0, "a directory")?),
            "USER" => StepAction::User(required(0, "a user")?),
            _ => return Err(format!("{} is no type of step; use COPY, RUN, ENV, WORKDIR or USER", quote(&self.r#type))),
        })
    }
}
