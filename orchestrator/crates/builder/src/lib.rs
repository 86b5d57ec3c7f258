//! Building an image from a Dockerfile. Each `RUN` has a sandbox of its own, and each step's layer is cached.

#![forbid(unsafe_code)]

mod dockerfile;
mod needs;
mod parcel;
mod stage;
mod steps;
pub mod templates;
mod words;

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use flashpan_backend::OutputSink;
use flashpan_host::last_lines;
use flashpan_image::name::Reference;
use flashpan_image::oci::{OWNER_LABEL, Platform};
use flashpan_image::store::Contents;
use flashpan_image::tree::Allowance;
use flashpan_image::{Images, Source, pull};
use flashpan_layer::Ignore;
use flashpan_runtime::{BuildSandboxes, Tiers};

pub use self::dockerfile::Dockerfile;
use self::dockerfile::{Copy, Instruction, Run};
use self::parcel::Parcel;
use self::stage::Stage;
use self::steps::{Maker, Target, parse_mode};
use self::words::{Lexer, Variables};

/// What a `RUN` may reach unless the caller says otherwise.
pub fn package_indexes() -> impl Iterator<Item = &'static str> {
    include_str!("../../../../images/package-indexes.txt")
        .lines()
        .filter(|line| !line.starts_with('#'))
        .flat_map(str::split_whitespace)
}

#[derive(Debug)]
pub struct Build<'a> {
    pub dockerfile: Dockerfile,
    pub context: PathBuf,
    /// The text of `.dockerignore`.
    pub ignore: String,
    pub args: Variables,
    pub target: Option<String>,
    pub use_cache: bool,
    pub plain_http: bool,
    pub allowance: Allowance,
    pub tiers: &'a Tiers,
    pub sandboxes: BuildSandboxes<'a>,
}

/// A build under way.
struct Builder<'a> {
    build: &'a Build<'a>,
    images: &'a Images,
    maker: Maker<'a>,
    /// The `ARG`s before the first `FROM`.
    globals: Variables,
    declared: BTreeSet<String>,
    finished: Vec<Stage>,
    /// How many stages have had a directory.
    opened: usize,
}

impl Build<'_> {
    /// `output` takes what the steps print. The caller holds the store.
    pub async fn run(&self, name: &Reference, is_trusted: bool, output: OutputSink<'_>) -> Result<Source> {
        let (images, lines, host) = (&*self.tiers.images, &self.dockerfile.lines, Platform::host());
        let facts = [("PLATFORM", host.name()), ("OS", host.os), ("ARCH", host.architecture)];
        let globals = facts.iter().flat_map(|(fact, value)| {
            ["TARGET", "BUILD"].map(|side| (format!("{side}{fact}"), value.clone()))
        });
        let (globals, (declared, finished, opened)) = (globals.collect(), Default::default());
        let maker = Maker {
            tiers: self.tiers,
            sandboxes: &self.sandboxes,
            owner: None,
            use_cache: self.use_cache,
            allowance: self.allowance,
            output,
        };
        let mut builder = Builder { build: self, images, maker, globals, declared, finished, opened };

        let (mut stage, mut needed, mut is_needed) = (None, None, true);
        for (step, line) in (1..).zip(lines) {
            if matches!(line.instruction, Instruction::From { .. }) {
                let lexer = Lexer { escape: self.dockerfile.escape, variables: &builder.globals };
                let needed = match &mut needed {
                    Some(needed) => needed,
                    None => needed.insert(needs::stages(lines, self.target.as_deref(), lexer)?.into_iter()),
                };
                let Some(next) = needed.next() else { break };
                is_needed = next;
                if !is_needed {
                    // An empty stage keeps its number.
                    builder.finished.extend(stage.take());
                    stage = Some(builder.open("scratch").await?);
                }
            }
            if !is_needed && !matches!(line.instruction, Instruction::Arg(_)) {
                continue;
            }
            let text = last_lines(line.text.as_bytes(), 1);
            eprintln!("flashpan: [{step}/{}] {text}", lines.len());
            builder
                .follow(&line.instruction, &mut stage)
                .await
                .with_context(|| format!("line {} ({text})", line.number))?;
        }
        for unused in self.args.keys().filter(|name| !builder.declared.contains(*name)) {
            eprintln!("flashpan: no ARG takes the --build-arg {unused:?}");
        }

        let mut stage = stage.context("the Dockerfile has no FROM")?;
        stage.contents.config.config.labels.remove(OWNER_LABEL);
        let (manifest, _tree) = builder.maker.finish(&mut stage).await?;
        images.add(name, manifest, is_trusted, Allowance::ANY).await
    }
}

impl Builder<'_> {
    async fn follow(&mut self, instruction: &Instruction, current: &mut Option<Stage>) -> Result<()> {
        let is_from = matches!(instruction, Instruction::From { .. });
        let variables =
            current.as_ref().filter(|_| !is_from).map_or_else(|| self.globals.clone(), Stage::variables);
        let lexer = Lexer { escape: self.build.dockerfile.escape, variables: &variables };
        let stage = match (instruction, current.as_mut()) {
            (Instruction::From { image, alias, platform }, _) => {
                let (asked, host) = (
                    platform.as_deref().map(|text| lexer.expand(text)).transpose()?,
                    Platform::host().name(),
                );
                ensure!(
                    asked.is_none_or(|asked| asked.starts_with(&host)),
                    "this host builds only for {host}; leave --platform out"
                );
                self.finished.extend(current.take());
                let stage = current.insert(self.open(&lexer.expand(image)?).await?);
                stage.alias.clone_from(alias);
                return self.maker.enter(stage, ".").await;
            }
            (Instruction::Arg(text), stage) => return self.declare(text, stage),
            (_, stage) => stage.context("only ARG may come before FROM")?,
        };
        let settings = &mut stage.contents.config.config;
        match instruction {
            Instruction::Run(run, caches) => {
                for dir in caches {
                    self.maker.make_dir(stage, &lexer.expand(dir)?).await?;
                }
                self.run(stage, run).await?;
            }
            Instruction::Copy(copy) => self.copy(stage, copy, lexer).await?,
            Instruction::Workdir(path) => self.maker.enter(stage, &lexer.expand(path)?).await?,
            Instruction::Env(text) => {
                lexer.pairs(text)?.iter().for_each(|(name, value)| settings.set_variable(name, value))
            }
            Instruction::Label(text) => settings.labels.extend(lexer.pairs(text)?),
            Instruction::User(text) => settings.user = lexer.expand(text)?,
            Instruction::Shell(words) => settings.shell = Some(words.clone()),
            _ => eprintln!("flashpan:   ignored, since each request says what to run"),
        }
        stage.contents.config.check()
    }

    async fn run(&mut self, stage: &mut Stage, run: &Run) -> Result<()> {
        let settings = &stage.contents.config.config;
        let argv = match run {
            Run::Exec(words) => words.clone(),
            Run::Shell(line) => {
                [settings.shell.clone().unwrap_or(vec!["/bin/sh".into(), "-c".into()]), vec![line.clone()]]
                    .concat()
            }
        };
        let user = settings.user.clone();
        self.maker.run(stage, argv, &user).await
    }

    async fn copy(&mut self, stage: &mut Stage, copy: &Copy, lexer: Lexer<'_>) -> Result<()> {
        let expand = |word: &Option<String>| word.as_deref().map(|word| lexer.expand(word)).transpose();
        let (from, chown, written) =
            (expand(&copy.from)?, expand(&copy.chown)?, lexer.expand(&copy.destination)?);
        let mode = expand(&copy.chmod)?
            .map(|text| parse_mode(&text).context("--chmod takes an octal mode, such as 755"))
            .transpose()?;
        let patterns = copy.sources.iter().map(|word| lexer.expand(word)).collect::<Result<_>>()?;
        let parcel = self.gather(from.as_deref(), patterns).await?;
        let has_wildcard = copy.sources.iter().any(|word| word.contains(['*', '?']));
        let target = Target { written, chown, mode, keeps_owners: from.is_some(), has_wildcard };
        self.maker.copy(stage, parcel, target).await
    }

    async fn gather(&mut self, from: Option<&str>, patterns: Vec<String>) -> Result<Parcel> {
        let (store, build) = (&self.images.store, self.build);
        let Some(name) = from else {
            let ignore = Ignore::parse(&build.ignore).context("in .dockerignore")?;
            let room = self.maker.allowance.total();
            return Parcel::from_context(store, &build.context, patterns, ignore, room).await;
        };
        let tree = match self.earlier(name) {
            Some(stage) => stage.tree().await?,
            None => self.open(name).await?.tree().await?,
        };
        Parcel::from_tree(store, &tree, patterns).await
    }

    fn declare(&mut self, text: &str, mut stage: Option<&mut Stage>) -> Result<()> {
        let escape = self.build.dockerfile.escape;
        for word in (Lexer { escape, variables: &self.globals }).split(text) {
            let variables = stage.as_ref().map_or_else(|| self.globals.clone(), |stage| stage.variables());
            let (name, default) =
                word.split_once('=').map_or((&*word, None), |(name, value)| (name, Some(value)));
            ensure!(!name.is_empty(), "write it as NAME or NAME=DEFAULT");
            let value = match (self.build.args.get(name), default) {
                (None, Some(default)) => Some(Lexer { escape, variables: &variables }.expand(default)?),
                (given, _) => given.or(self.globals.get(name)).cloned(),
            };
            self.declared.insert(name.into());
            stage
                .as_mut()
                .map_or(&mut self.globals, |stage| &mut stage.args)
                .extend(value.map(|value| (name.into(), value)));
        }
        Ok(())
    }

    fn earlier(&mut self, name: &str) -> Option<&mut Stage> {
        let by_alias = self.finished.iter().rposition(|stage| stage.alias == Some(name.to_lowercase()));
        self.finished.get_mut(by_alias.or(name.parse().ok())?)
    }

    /// A new stage that starts as an earlier one, as an image that is here, or as one that is pulled.
    async fn open(&mut self, name: &str) -> Result<Stage> {
        let images = self.images;
        let (contents, args) = match self.earlier(name) {
            Some(stage) => (stage.contents.clone(), stage.args.clone()),
            None if name == "scratch" => (Contents::default(), Variables::new()),
            None => {
                if images.look_up(name)?.is_none() {
                    let reference = name.parse()?;
                    let manifest =
                        pull::pull(&images.store, &reference, self.build.plain_http, self.build.allowance)
                            .await?;
                    images.add(&reference, manifest, false, self.build.allowance).await?;
                }
                let source = images.source(name).await?;
                let contents = images.contents(&source).await?;
                // Else a key could choose what the operator builds on, by taking a well-known name first.
                ensure!(
                    !contents.config.config.labels.contains_key(OWNER_LABEL) || source.digest.goes_by(name),
                    "{name} was made with an API key; to build on it, write its digest, {}",
                    source.digest.short()
                );
                (contents, Variables::new())
            }
        };
        self.opened += 1;
        let dir = self.build.tiers.scratch_dir().join(format!("stage-{}", self.opened));
        Stage::new(&images.store, dir, contents).map(|mut stage| {
            stage.args = args;
            stage
        })
    }
}

#[cfg(feature = "fuzz")]
pub fn fuzz(text: &str) {
    drop(dockerfile::Dockerfile::parse(text));
    let lexer = words::Lexer { escape: '\\', variables: &[("A".into(), "b c".into())].into() };
    drop((lexer.split(text), lexer.expand(text), lexer.pairs(text)));
}
