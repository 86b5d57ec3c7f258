//! Builds an image from a Dockerfile, one instruction at a time.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use flashpan_backend::OutputSink;
use flashpan_host::last_lines;
use flashpan_image::name::Reference;
use flashpan_image::oci::{OWNER_LABEL, Platform};
use flashpan_image::store::ImageContents;
use flashpan_image::tree::UnpackLimit;
use flashpan_image::{ImageCatalog, ResolvedImage, pull};
use flashpan_layer::DockerIgnore;
use flashpan_runtime::{BuildSandboxes, Tiers};

use crate::copy_sources::CopySources;
use crate::dockerfile::{CopyInstruction, Dockerfile, Instruction, RunCommand};
use crate::lexer::{Lexer, Variables};
use crate::stage::Stage;
use crate::stage_graph::required_stages;
use crate::step_executor::{CopyOptions, StepExecutor, parse_mode};

/// Returns the hosts that a `RUN` may reach unless the caller says otherwise.
pub fn package_indexes() -> impl Iterator<Item = &'static str> {
    include_str!("../../../../images/package-indexes.txt")
        .lines()
        .filter(|line| !line.starts_with('#'))
        .flat_map(str::split_whitespace)
}

/// A `DockerfileBuild` is a Dockerfile with everything that is needed to build it.
#[derive(Debug)]
pub struct DockerfileBuild<'a> {
    pub dockerfile: Dockerfile,
    /// This is the build context: the directory that `COPY` reads from.
    pub context: PathBuf,
    /// This is the text of `.dockerignore`.
    pub dockerignore: String,
    /// These are the values of `--build-arg`.
    pub build_args: Variables,
    /// This names the stage to build. The default is the last stage.
    pub target: Option<String>,
    pub use_cache: bool,
    /// If this is set, base images are pulled without TLS.
    pub plain_http: bool,
    /// This bounds what a pulled image, and what the new layers, may unpack to.
    pub unpack_limit: UnpackLimit,
    pub tiers: &'a Tiers,
    pub sandboxes: BuildSandboxes<'a>,
}

/// A `BuildRun` is the state of a Dockerfile's build while it is under way.
struct BuildRun<'a> {
    build: &'a DockerfileBuild<'a>,
    images: &'a ImageCatalog,
    executor: StepExecutor<'a>,
    /// These are the `ARG`s before the first `FROM`.
    global_args: Variables,
    /// These are the names of all `ARG`s so far, by which an unused `--build-arg` is noticed.
    declared_args: BTreeSet<String>,
    finished_stages: Vec<Stage>,
    /// This counts the stages that have been given a directory.
    stages_opened: usize,
}

impl DockerfileBuild<'_> {
    /// Builds the image and stores it under `name`. `output` takes what the steps print. The caller holds the image
    /// store, so that no blob is collected meanwhile.
    pub async fn run(
        &self,
        name: &Reference,
        is_trusted: bool,
        output: OutputSink<'_>,
    ) -> Result<ResolvedImage> {
        let images = &*self.tiers.images;
        let executor = StepExecutor {
            tiers: self.tiers,
            sandboxes: &self.sandboxes,
            owner: None,
            use_cache: self.use_cache,
            unpack_limit: self.unpack_limit,
            output,
        };
        let mut builder = BuildRun {
            build: self,
            images,
            executor,
            global_args: platform_args(),
            declared_args: BTreeSet::new(),
            finished_stages: Vec::new(),
            stages_opened: 0,
        };
        let stage = builder.execute_all().await?;
        for unused in self.build_args.keys().filter(|name| !builder.declared_args.contains(*name)) {
            eprintln!("flashpan: no ARG takes the --build-arg {unused:?}");
        }

        let mut stage = stage.context("the Dockerfile has no FROM")?;
        stage.contents.config.config.labels.remove(OWNER_LABEL);
        let image = builder.executor.finish(&mut stage).await?;
        images.add(name, image.manifest.clone(), is_trusted, UnpackLimit::UNLIMITED).await
    }
}

/// Returns the `ARG`s that Docker predefines, such as `TARGETARCH`.
fn platform_args() -> Variables {
    let host = Platform::host();
    let mut args = Variables::new();
    for (suffix, value) in [("PLATFORM", host.name()), ("OS", host.os), ("ARCH", host.architecture)] {
        args.insert(format!("TARGET{suffix}"), value.clone());
        args.insert(format!("BUILD{suffix}"), value);
    }
    args
}

impl BuildRun<'_> {
    /// Executes the target stage and the stages that it depends on. Returns the target, or `None` if there is no `FROM`.
    async fn execute_all(&mut self) -> Result<Option<Stage>> {
        let build = self.build;
        let lines = &build.dockerfile.lines;
        let mut stage = None;
        // This is computed at the first `FROM`, when the global `ARG`s are known.
        let mut required = None;
        let mut is_required = true;
        for (step, line) in (1..).zip(lines) {
            if matches!(line.instruction, Instruction::From { .. }) {
                let lexer = Lexer { escape: build.dockerfile.escape, variables: &self.global_args };
                let required = match &mut required {
                    Some(required) => required,
                    None => {
                        required.insert(required_stages(lines, build.target.as_deref(), lexer)?.into_iter())
                    }
                };
                let Some(next) = required.next() else { break };
                is_required = next;
                if !is_required {
                    // An empty stage stands in for the skipped one, so that later stages keep their numbers.
                    self.finished_stages.extend(stage.take());
                    stage = Some(self.open_stage("scratch").await?);
                }
            }
            if !is_required && !matches!(line.instruction, Instruction::Arg(_)) {
                continue;
            }
            let text = last_lines(line.text.as_bytes(), 1);
            eprintln!("flashpan: [{step}/{}] {text}", lines.len());
            self.execute(&line.instruction, &mut stage)
                .await
                .with_context(|| format!("line {} ({text})", line.number))?;
        }
        Ok(stage)
    }

    /// Executes one instruction in the current stage. A `FROM` replaces that stage.
    async fn execute(&mut self, instruction: &Instruction, current: &mut Option<Stage>) -> Result<()> {
        let is_from = matches!(instruction, Instruction::From { .. });
        let variables = match current {
            Some(stage) if !is_from => stage.variables(),
            _ => self.global_args.clone(),
        };
        let lexer = Lexer { escape: self.build.dockerfile.escape, variables: &variables };
        let stage = match (instruction, current.as_mut()) {
            (Instruction::From { image, alias, platform }, _) => {
                if let Some(platform) = platform {
                    let host = Platform::host().name();
                    ensure!(
                        lexer.expand(platform)?.starts_with(&host),
                        "this host builds only for {host}; leave --platform out"
                    );
                }
                self.finished_stages.extend(current.take());
                let stage = current.insert(self.open_stage(&lexer.expand(image)?).await?);
                stage.alias.clone_from(alias);
                return self.executor.set_workdir(stage, ".").await;
            }
            (Instruction::Arg(text), stage) => return self.declare_args(text, stage),
            (_, stage) => stage.context("only ARG may come before FROM")?,
        };
        let settings = &mut stage.contents.config.config;
        match instruction {
            Instruction::Run { command, cache_dirs } => {
                for dir in cache_dirs {
                    self.executor.make_dir(stage, &lexer.expand(dir)?).await?;
                }
                self.run(stage, command).await?;
            }
            Instruction::Copy(copy) => self.copy(stage, copy, lexer).await?,
            Instruction::Workdir(path) => self.executor.set_workdir(stage, &lexer.expand(path)?).await?,
            Instruction::Env(text) => {
                for (name, value) in lexer.pairs(text)? {
                    settings.set_variable(&name, &value);
                }
            }
            Instruction::Label(text) => settings.labels.extend(lexer.pairs(text)?),
            Instruction::User(text) => settings.user = lexer.expand(text)?,
            Instruction::Shell(words) => settings.shell = Some(words.clone()),
            _ => eprintln!("flashpan:   ignored, since each request says what to run"),
        }
        stage.contents.config.check()
    }

    /// Executes a `RUN`. The shell form goes to the stage's `SHELL`.
    async fn run(&mut self, stage: &mut Stage, command: &RunCommand) -> Result<()> {
        let settings = &stage.contents.config.config;
        let argv = match command {
            RunCommand::Exec(words) => words.clone(),
            RunCommand::Shell(line) => {
                [settings.shell.clone().unwrap_or(vec!["/bin/sh".into(), "-c".into()]), vec![line.clone()]]
                    .concat()
            }
        };
        let user = settings.user.clone();
        self.executor.run(stage, argv, &user).await
    }

    async fn copy(&mut self, stage: &mut Stage, copy: &CopyInstruction, lexer: Lexer<'_>) -> Result<()> {
        let expand = |word: &Option<String>| word.as_deref().map(|word| lexer.expand(word)).transpose();
        let from = expand(&copy.from)?;
        let chown = expand(&copy.chown)?;
        let destination = lexer.expand(&copy.destination)?;
        let mode = expand(&copy.chmod)?
            .map(|text| parse_mode(&text).context("--chmod takes an octal mode, such as 755"))
            .transpose()?;
        let patterns = copy.sources.iter().map(|word| lexer.expand(word)).collect::<Result<_>>()?;
        let sources = self.collect_sources(from.as_deref(), patterns).await?;
        let has_wildcard = copy.sources.iter().any(|word| word.contains(['*', '?']));
        let options = CopyOptions { destination, chown, mode, keeps_owners: from.is_some(), has_wildcard };
        self.executor.copy(stage, sources, options).await
    }

    /// Packs the sources of a `COPY` from the build context, or from the stage or image that `--from` names.
    async fn collect_sources(&mut self, from: Option<&str>, patterns: Vec<String>) -> Result<CopySources> {
        let store = &self.images.store;
        let build = self.build;
        let Some(name) = from else {
            let ignore = DockerIgnore::parse(&build.dockerignore).context("in .dockerignore")?;
            let max_bytes = self.executor.unpack_limit.total();
            return CopySources::from_context(store, &build.context, patterns, ignore, max_bytes).await;
        };
        let tree = match self.earlier_stage(name) {
            Some(stage) => stage.tree().await?,
            None => self.open_stage(name).await?.tree().await?,
        };
        CopySources::from_tree(store, &tree, patterns).await
    }

    /// Executes an `ARG`, which is global if there is no stage yet.
    fn declare_args(&mut self, text: &str, mut stage: Option<&mut Stage>) -> Result<()> {
        let escape = self.build.dockerfile.escape;
        for word in (Lexer { escape, variables: &self.global_args }).split(text) {
            let variables =
                stage.as_ref().map_or_else(|| self.global_args.clone(), |stage| stage.variables());
            let (name, default) = match word.split_once('=') {
                Some((name, default)) => (name, Some(default)),
                None => (word.as_str(), None),
            };
            ensure!(!name.is_empty(), "write it as NAME or NAME=DEFAULT");
            let value = match (self.build.build_args.get(name), default) {
                (None, Some(default)) => Some(Lexer { escape, variables: &variables }.expand(default)?),
                (given, _) => given.or(self.global_args.get(name)).cloned(),
            };
            self.declared_args.insert(name.into());
            let args = match &mut stage {
                Some(stage) => &mut stage.args,
                None => &mut self.global_args,
            };
            if let Some(value) = value {
                args.insert(name.into(), value);
            }
        }
        Ok(())
    }

    /// Returns the finished stage that has this alias or number.
    fn earlier_stage(&mut self, name: &str) -> Option<&mut Stage> {
        let by_alias =
            self.finished_stages.iter().rposition(|stage| stage.alias == Some(name.to_lowercase()));
        self.finished_stages.get_mut(by_alias.or(name.parse().ok())?)
    }

    /// Opens a stage that starts from an earlier stage, from `scratch`, or from an image.
    async fn open_stage(&mut self, name: &str) -> Result<Stage> {
        let (contents, args) = match self.earlier_stage(name) {
            Some(stage) => (stage.contents.clone(), stage.args.clone()),
            None if name == "scratch" => (ImageContents::default(), Variables::new()),
            None => (self.find_or_pull(name).await?, Variables::new()),
        };
        self.stages_opened += 1;
        let dir = self.build.tiers.scratch_dir().join(format!("stage-{}", self.stages_opened));
        let mut stage = Stage::new(&self.images.store, dir, contents)?;
        stage.args = args;
        Ok(stage)
    }

    /// Returns the configuration and layers of the image `name`, which is pulled if it is not here.
    async fn find_or_pull(&mut self, name: &str) -> Result<ImageContents> {
        let images = self.images;
        if images.look_up(name)?.is_none() {
            let reference = name.parse()?;
            let manifest =
                pull::pull(&images.store, &reference, self.build.plain_http, self.build.unpack_limit).await?;
            images.add(&reference, manifest, false, self.build.unpack_limit).await?;
        }
        let source = images.resolve_or_build(name).await?;
        let contents = images.contents(&source).await?;
        // What an API key made is built on only if the operator asks for that very image.
        ensure!(
            !contents.config.config.labels.contains_key(OWNER_LABEL)
                || source.digest.is_named_by(name)
                || flashpan_image::template::key_of(name).is_some(),
            "{name} was made with an API key; to build on it, write its digest, {}",
            source.digest.short()
        );
        Ok(contents)
    }
}
