//! Reading a Dockerfile. All of it is checked before any of it is done.

use anyhow::{Context, Result, anyhow, bail, ensure};
use parse_dockerfile::{Command, Flag, Instruction as Parsed, RunInstruction, Source, UnescapedString};

const MAX_INSTRUCTIONS: usize = 1000;

#[derive(Debug)]
pub struct Dockerfile {
    pub escape: char,
    pub lines: Vec<Line>,
}

#[derive(Debug)]
pub struct Line {
    pub number: usize,
    /// Its first line, as written.
    pub text: String,
    pub instruction: Instruction,
}

/// Its words still have their quotes and variables.
#[derive(Debug)]
pub enum Instruction {
    From {
        image: String,
        alias: Option<String>,
        platform: Option<String>,
    },
    /// With the directories that it asks a cache for.
    Run(Run, Vec<String>),
    Copy(Copy),
    Arg(String),
    Env(String),
    Label(String),
    Workdir(String),
    User(String),
    Shell(Vec<String>),
    /// It says how Docker is to start the image, and a request says that here.
    Ignored,
}

#[derive(Debug)]
pub enum Run {
    Shell(String),
    Exec(Vec<String>),
}

#[derive(Debug)]
pub struct Copy {
    pub sources: Vec<String>,
    pub destination: String,
    pub from: Option<String>,
    pub chown: Option<String>,
    pub chmod: Option<String>,
}

impl Dockerfile {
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
            let (start, instruction) = convert(parsed, escape);
            let (number, first) =
                (text[..start].matches('\n').count() + 1, text[start..].lines().next().unwrap_or_default());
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

/// The values of the `known` flags.
fn flags<const N: usize>(keyword: &str, given: &[Flag], known: [&str; N]) -> Result<[Option<String>; N]> {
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

/// Also returns where it starts.
fn convert(parsed: &Parsed, escape: char) -> (usize, Result<Instruction>) {
    let (keyword, instruction) = match parsed {
        Parsed::From(from) => {
            let (image, alias) =
                (text(&from.image), from.as_.as_ref().map(|(_, name)| name.value.to_lowercase()));
            (
                &from.from,
                flags("FROM", &from.options, ["platform"]).map(|[platform]| Instruction::From {
                    image,
                    alias,
                    platform,
                }),
            )
        }
        Parsed::Run(run) => {
            (&run.run, command(run, escape).map(|command| Instruction::Run(command, caches(run))))
        }
        Parsed::Copy(copy) => {
            let source = |source: &Source| match source {
                Source::Path(path) => Ok(text(path)),
                _ => bail!("COPY from a here-document is not supported; put the text in a file"),
            };
            let read = flags("COPY", &copy.options, ["from", "chown", "chmod", "link"]).and_then(
                |[from, chown, chmod, _]| {
                    let sources = copy.src.iter().map(source).collect::<Result<_>>()?;
                    Ok(Instruction::Copy(Copy { sources, destination: text(&copy.dest), from, chown, chmod }))
                },
            );
            (&copy.copy, read)
        }
        Parsed::Arg(it) => (&it.arg, Ok(Instruction::Arg(text(&it.arguments)))),
        Parsed::Env(it) => (&it.env, Ok(Instruction::Env(text(&it.arguments)))),
        Parsed::Label(it) => (&it.label, Ok(Instruction::Label(text(&it.arguments)))),
        Parsed::Workdir(it) => (&it.workdir, Ok(Instruction::Workdir(text(&it.arguments)))),
        Parsed::User(it) => (&it.user, Ok(Instruction::User(text(&it.arguments)))),
        Parsed::Shell(it) => (&it.shell, Ok(Instruction::Shell(it.arguments.iter().map(text).collect()))),
        Parsed::Cmd(it) => (&it.cmd, Ok(Instruction::Ignored)),
        Parsed::Entrypoint(it) => (&it.entrypoint, Ok(Instruction::Ignored)),
        Parsed::Expose(it) => (&it.expose, Ok(Instruction::Ignored)),
        Parsed::Healthcheck(it) => (&it.healthcheck, Ok(Instruction::Ignored)),
        Parsed::Maintainer(it) => (&it.maintainer, Ok(Instruction::Ignored)),
        Parsed::Stopsignal(it) => (&it.stopsignal, Ok(Instruction::Ignored)),
        Parsed::Volume(it) => (&it.volume, Ok(Instruction::Ignored)),
        Parsed::Add(it) => {
            (&it.add, Err(anyhow!("ADD is not supported; use COPY, and RUN to download or unpack")))
        }
        Parsed::Onbuild(it) => {
            (&it.onbuild, Err(anyhow!("ONBUILD is not supported; put the step in the later Dockerfile")))
        }
        _ => return (0, Err(anyhow!("an instruction is not supported"))),
    };
    (keyword.span.start, instruction)
}

fn caches(run: &RunInstruction) -> Vec<String> {
    let parts =
        run.options.iter().filter_map(|flag| flag.value.as_ref()).flat_map(|value| value.value.split(','));
    let pairs = parts.filter_map(|part| part.split_once('='));
    pairs
        .filter(|(key, _)| ["target", "dst", "destination"].contains(key))
        .map(|(_, dir)| dir.into())
        .collect()
}

fn command(run: &RunInstruction, escape: char) -> Result<Run> {
    flags("RUN", &run.options, ["mount"])?;
    // Without a cache the step is only slower.
    let is_cache = |flag: &Flag| {
        flag.value.as_ref().is_some_and(|value| value.value.split(',').any(|part| part == "type=cache"))
    };
    ensure!(
        run.options.iter().all(is_cache),
        "RUN --mount is not supported, other than `type=cache`; COPY the files instead"
    );
    let line = match &run.arguments {
        Command::Exec(words) => return Ok(Run::Exec(words.value.iter().map(text).collect())),
        Command::Shell(line) => unfold(line.value, escape),
        _ => bail!("this form of RUN is not supported"),
    };
    const END: &str = "FLASHPAN_END_OF_DOCUMENT";
    let Some(document) = run.here_docs.first() else { return Ok(Run::Shell(line)) };
    let (body, quote) = (&document.value, if document.expand { "" } else { "'" });
    Ok(Run::Shell(match body.strip_prefix("#!").and_then(|rest| rest.lines().next()) {
        _ if !line.trim().is_empty() => format!("<<{quote}{END}{quote} {line}\n{body}{END}\n"),
        Some(interpreter) => format!("{interpreter} /dev/fd/3 3<<'{END}'\n{body}{END}\n"),
        None => body.to_string(),
    }))
}

/// Joins continued lines, and leaves out the comments and empty lines among them.
fn unfold(text: &str, escape: char) -> String {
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
        let Line { number: 3, instruction: Instruction::Run(Run::Shell(line), _), .. } = &file.lines[1]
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
