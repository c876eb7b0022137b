"""The files that make an adapter's folder an MLflow model. The base model stays where it is."""

from pathlib import Path

from tunegate.champion.version import Report

FILES = ("MLmodel", "code", "conda.yaml", "python_env.yaml", "requirements.txt", "registered_model_meta")
_LOADER = Path(__file__).with_name("tunegate_chat.py")


def write(folder: Path, report: Report) -> None:
    import mlflow.pyfunc  # slow to import, and only a run that trains needs it

    needed = ["mlflow", "torch", "transformers", "peft", "accelerate"]
    needed += ["bitsandbytes"] * (report.training.quantization == "nf4")
    pins = [f"{name}=={report.libraries[name].partition('+')[0]}" for name in needed]
    mlflow.pyfunc.save_model(str(folder), loader_module=_LOADER.stem, code_paths=[str(_LOADER)], pip_requirements=pins)
    for path in folder.iterdir():  # MLflow also copies in the lock files of a uv project in the working folder
        if path.name not in FILES:
            path.unlink()
