//! Building an image from a Dockerfile. Each `RUN` has a sandbox of its own, and each step's layer is cached.

mod dockerfile;
mod needs;
mod parcel;
mod stage;
mod steps;
mod words;

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

pub use self::dockerfile::Dockerfile;
use self::dockerfile::Instruction;
use self::stage::Stage;
use self::words::{Lexer, Variables};
use crate::host::last_lines;
use crate::image::name::Reference;
use crate::image::oci::Platform;
use crate::image::store::Contents;
use crate::image::tree::Allowance;
use crate::image::{Images, Source, pull};
use crate::sandbox::{BuildStep, Output, Tiers};

/// What a `RUN` may reach unless the caller says otherwise.
pub fn package_indexes() -> impl Iterator<Item = &'static str> {
    include_str!("../../../images/package-indexes.txt")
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
    pub sandboxes: BuildStep<'a>,
}

/// A build under way.
struct Builder<'a> {
    build: &'a Build<'a>,
    images: &'a Images,
    allowance: Allowance,
    /// The `ARG`s before the first `FROM`.
    globals: Variables,
    declared: BTreeSet<String>,
    finished: Vec<Stage>,
    /// How many stages have had a directory.
    opened: usize,
    output: Output<'a>,
}

impl Build<'_> {
    /// `output` takes what the steps print. The caller holds the store.
    pub async fn run(&self, name: &Reference, is_trusted: bool, output: Output<'_>) -> Result<Source> {
        let (images, lines, host) = (&*self.tiers.images, &self.dockerfile.lines, Platform::host());
        let facts = [("PLATFORM", host.name()), ("OS", host.os), ("ARCH", host.architecture)];
        let globals = facts.iter().flat_map(|(fact, value)| {
            ["TARGET", "BUILD"].map(|side| (format!("{side}{fact}"), value.clone()))
        });
        let (globals, (declared, finished, opened)) = (globals.collect(), Default::default());
        let mut builder = Builder {
            build: self,
            images,
            allowance: self.allowance,
            globals,
            declared,
            finished,
            opened,
            output,
        };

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
        stage.contents.config.check()?;
        let manifest = images.store.put_image(&stage.contents)?;
        let mut _adopted = None;
        if !images.is_unpacked(&manifest.digest) {
            stage.tree().await?.finish(&stage.contents.config).await?;
            _adopted = Some(images.adopt(&manifest.digest, &stage.dir).await?);
        }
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
                return self.enter(stage, ".").await;
            }
            (Instruction::Arg(text), stage) => return self.declare(text, stage),
            (_, stage) => stage.context("only ARG may come before FROM")?,
        };
        let settings = &mut stage.contents.config.config;
        match instruction {
            Instruction::Run(run, caches) => {
                for dir in caches {
                    self.make_dir(stage, &lexer.expand(dir)?).await?;
                }
                self.run(stage, run).await?;
            }
            Instruction::Copy(copy) => self.copy(stage, copy, lexer).await?,
            Instruction::Workdir(path) => self.enter(stage, &lexer.expand(path)?).await?,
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
                (images.contents(&images.source(name).await?).await?, Variables::new())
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
