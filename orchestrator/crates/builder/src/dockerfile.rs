//! Parses a Dockerfile. Every instruction is checked before the first is executed.

use anyhow::{Context, Result, anyhow, bail, ensure};
use parse_dockerfile::{Command, Flag, Instruction as Parsed, RunInstruction, Source, UnescapedString};

const MAX_INSTRUCTIONS: usize = 1000;

/// A `Dockerfile` is a list of instructions that are all supported.
#[derive(Debug)]
pub struct Dockerfile {
    /// This is the character that the `escape` directive sets, or else a backslash.
    pub escape: char,
    pub lines: Vec<Line>,
}

/// A `Line` is one instruction with its place in the Dockerfile.
#[derive(Debug)]
pub struct Line {
    pub number: usize,
    /// This is the instruction's first line, as written.
    pub text: String,
    pub instruction: Instruction,
}

/// An `Instruction` is one Dockerfile instruction. Its words still have their quotes and variables.
#[derive(Debug)]
pub enum Instruction {
    From {
        image: String,
        alias: Option<String>,
        platform: Option<String>,
    },
    Run {
        command: RunCommand,
        /// These are the targets of `--mount=type=cache`.
        cache_dirs: Vec<String>,
    },
    Copy(CopyInstruction),
    Arg(String),
    Env(String),
    Label(String),
    Workdir(String),
    User(String),
    Shell(Vec<String>),
    /// This stands for `CMD`, `EXPOSE` and the others that tell Docker how to start the image. Here each request says
    /// what to run.
    Ignored,
}

/// A `RunCommand` is the command of a `RUN`, in shell form or exec form.
#[derive(Debug)]
pub enum RunCommand {
    Shell(String),
    Exec(Vec<String>),
}

/// A `CopyInstruction` holds the arguments and flags of a `COPY`.
#[derive(Debug)]
pub struct CopyInstruction {
    pub sources: Vec<String>,
    pub destination: String,
    pub from: Option<String>,
    pub chown: Option<String>,
    pub chmod: Option<String>,
}

impl Dockerfile {
    /// Parses `text`. An unsupported instruction or flag is refused with its line number.
    pub fn parse(text: &str) -> Result<Dockerfile> {
        let text = text.replace("\r\n", "\n");
        let parsed = parse_dockerfile::parse(&text).map_err(|error| {
            let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
            let hint =
                if text.contains("<<") { ". A here-document must come first, as in `RUN <<END`" } else { "" };
            anyhow!("{}, in {}{hint}", error.to_string().escape_debug(), flashpan_types::policy::quote(line))
        })?;
        ensure!(
            parsed.instructions.len() <= MAX_INSTRUCTIONS,
            "it has more than {MAX_INSTRUCTIONS} instructions"
        );
        let escape = parsed.parser_directives.escape.as_ref().map_or('\\', |directive| directive.value.value);
        let read = |parsed: &Parsed| {
            let Converted { start, instruction } = convert(parsed, escape);
            let number = text[..start].matches('\n').count() + 1;
            let first = text[start..].lines().next().unwrap_or_default();
            Ok(Line {
                number,
                text: first.into(),
                instruction: instruction.with_context(|| format!("line {number}"))?,
            })
        };
        Ok(Dockerfile { escape, lines: parsed.instructions.iter().map(read).collect::<Result<_>>()? })
    }
}

fn text(word: &UnescapedString) -> String {
    word.value.to_string()
}

/// Returns the values of the `known` flags, in order, and refuses any other flag.
fn flag_values<const N: usize>(
    keyword: &str,
    given: &[Flag],
    known: [&str; N],
) -> Result<[Option<String>; N]> {
    if let Some(flag) = given.iter().find(|flag| !known.contains(&&*flag.name.value)) {
        bail!("{keyword} --{} is not supported; leave it out", flag.name.value.escape_debug());
    }
    let value = |name| {
        given
            .iter()
            .rfind(|flag| flag.name.value == name)
            .map(|flag| flag.value.as_ref().map(text).unwrap_or_default())
    };
    Ok(known.map(value))
}

/// A `Converted` is one of the parser's instructions in this crate's form, or the reason that it is refused.
struct Converted {
    /// This is the byte offset of the instruction's keyword.
    start: usize,
    instruction: Result<Instruction>,
}

fn convert(parsed: &Parsed, escape: char) -> Converted {
    let (keyword, instruction) = match parsed {
        Parsed::From(from) => {
            let image = text(&from.image);
            let alias = from.as_.as_ref().map(|(_, name)| name.value.to_lowercase());
            (
                &from.from,
                flag_values("FROM", &from.options, ["platform"]).map(|[platform]| Instruction::From {
                    image,
                    alias,
                    platform,
                }),
            )
        }
        Parsed::Run(run) => (
            &run.run,
            run_command(run, escape)
                .map(|command| Instruction::Run { command, cache_dirs: cache_mount_dirs(run) }),
        ),
        Parsed::Copy(copy) => {
            let source = |source: &Source| match source {
                Source::Path(path) => Ok(text(path)),
                _ => bail!("COPY from a here-document is not supported; put the text in a file"),
            };
            let read = flag_values("COPY", &copy.options, ["from", "chown", "chmod", "link"]).and_then(
                |[from, chown, chmod, _]| {
                    let sources = copy.src.iter().map(source).collect::<Result<_>>()?;
                    Ok(Instruction::Copy(CopyInstruction {
                        sources,
                        destination: text(&copy.dest),
                        from,
                        chown,
                        chmod,
                    }))
                },
            );
            (&copy.copy, read)
        }
        Parsed::Arg(parsed) => (&parsed.arg, Ok(Instruction::Arg(text(&parsed.arguments)))),
        Parsed::Env(parsed) => (&parsed.env, Ok(Instruction::Env(text(&parsed.arguments)))),
        Parsed::Label(parsed) => (&parsed.label, Ok(Instruction::Label(text(&parsed.arguments)))),
        Parsed::Workdir(parsed) => (&parsed.workdir, Ok(Instruction::Workdir(text(&parsed.arguments)))),
        Parsed::User(parsed) => (&parsed.user, Ok(Instruction::User(text(&parsed.arguments)))),
        Parsed::Shell(parsed) => {
            (&parsed.shell, Ok(Instruction::Shell(parsed.arguments.iter().map(text).collect())))
        }
        Parsed::Cmd(parsed) => (&parsed.cmd, Ok(Instruction::Ignored)),
        Parsed::Entrypoint(parsed) => (&parsed.entrypoint, Ok(Instruction::Ignored)),
        Parsed::Expose(parsed) => (&parsed.expose, Ok(Instruction::Ignored)),
        Parsed::Healthcheck(parsed) => (&parsed.healthcheck, Ok(Instruction::Ignored)),
        Parsed::Maintainer(parsed) => (&parsed.maintainer, Ok(Instruction::Ignored)),
        Parsed::Stopsignal(parsed) => (&parsed.stopsignal, Ok(Instruction::Ignored)),
        Parsed::Volume(parsed) => (&parsed.volume, Ok(Instruction::Ignored)),
        Parsed::Add(parsed) => {
            (&parsed.add, Err(anyhow!("ADD is not supported; use COPY, and RUN to download or unpack")))
        }
        Parsed::Onbuild(parsed) => {
            (&parsed.onbuild, Err(anyhow!("ONBUILD is not supported; put the step in the later Dockerfile")))
        }
        _ => return Converted { start: 0, instruction: Err(anyhow!("an instruction is not supported")) },
    };
    Converted { start: keyword.span.start, instruction }
}

/// Returns the directories for which a `RUN` asks for a cache mount.
fn cache_mount_dirs(run: &RunInstruction) -> Vec<String> {
    let parts =
        run.options.iter().filter_map(|flag| flag.value.as_ref()).flat_map(|value| value.value.split(','));
    let pairs = parts.filter_map(|part| part.split_once('='));
    pairs
        .filter(|(key, _)| ["target", "dst", "destination"].contains(key))
        .map(|(_, dir)| dir.into())
        .collect()
}

/// Returns the command of a `RUN`. A here-document becomes part of the shell's command line.
fn run_command(run: &RunInstruction, escape: char) -> Result<RunCommand> {
    flag_values("RUN", &run.options, ["mount"])?;
    // A cache mount is accepted and not provided, since without it the step is only slower.
    let is_cache = |flag: &Flag| {
        flag.value.as_ref().is_some_and(|value| value.value.split(',').any(|part| part == "type=cache"))
    };
    ensure!(
        run.options.iter().all(is_cache),
        "RUN --mount is not supported, other than `type=cache`; COPY the files instead"
    );
    let line = match &run.arguments {
        Command::Exec(words) => return Ok(RunCommand::Exec(words.value.iter().map(text).collect())),
        Command::Shell(line) => join_continued_lines(line.value, escape),
        _ => bail!("this form of RUN is not supported"),
    };
    const END: &str = "FLASHPAN_END_OF_DOCUMENT";
    let Some(document) = run.here_docs.first() else { return Ok(RunCommand::Shell(line)) };
    let body = &document.value;
    let quote = if document.expand { "" } else { "'" };
    Ok(RunCommand::Shell(match body.strip_prefix("#!").and_then(|rest| rest.lines().next()) {
        _ if !line.trim().is_empty() => format!("<<{quote}{END}{quote} {line}\n{body}{END}\n"),
        Some(interpreter) => format!("{interpreter} /dev/fd/3 3<<'{END}'\n{body}{END}\n"),
        None => body.to_string(),
    }))
}

/// Joins continued lines, and leaves out the comments and empty lines among them.
fn join_continued_lines(text: &str, escape: char) -> String {
    let kept = text
        .lines()
        .enumerate()
        .filter(|(index, line)| *index == 0 || !(line.trim().is_empty() || line.trim().starts_with('#')));
    kept.map(|(_, line)| line.trim_end().strip_suffix(escape).unwrap_or(line)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_continued_command_is_one_line_without_its_comments() {
        let file = Dockerfile::parse("FROM a\r\n\r\nrun one \\ \r\n# note\r\n\r\n  && two\r\n").unwrap();
        let Line {
            number: 3, instruction: Instruction::Run { command: RunCommand::Shell(line), .. }, ..
        } = &file.lines[1]
        else {
            panic!("{file:?}")
        };
        assert_eq!(line, "one   && two");
    }

    #[test]
    fn what_is_not_supported_is_refused_by_name_and_line() {
        for (line, name) in [
            ("ADD a b", "line 2: ADD"),
            ("ONBUILD RUN a", "line 2: ONBUILD"),
            ("RUN --network=host a", "line 2: RUN --network"),
            ("RUN --mount=type=secret,id=a a", "line 2: RUN --mount"),
            ("COPY --parents a b", "line 2: COPY --parents"),
            ("FORM a", "FORM"),
        ] {
            let error = format!("{:#}", Dockerfile::parse(&format!("FROM a\n{line}\n")).unwrap_err());
            assert!(error.contains(name), "{error}");
        }
    }
}
