#![forbid(unsafe_code)]

fn main() -> std::process::ExitCode {
    flashpan::cli::main()
}
