fn main() -> std::process::ExitCode {
    kvdock_cli::run(std::env::args_os()).into()
}
