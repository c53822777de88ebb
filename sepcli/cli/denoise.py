"""`sepcli denoise`."""

from sepcli.cli import flags


def denoise_recordings(
    inputs: flags.Inputs = None,
    output: flags.Output = "separated",
    model: flags.Model = None,
    max_attenuation: flags.MaxAttenuation = None,
    references: flags.References = None,
    residual: flags.Residual = False,
    plot: flags.Plot = False,
    raw: flags.Raw = False,
    channel: flags.Channel = None,
    files_from: flags.FilesFrom = None,
    root: flags.Root = None,
    name_template: flags.NameTemplate = flags.DEFAULT_NAME_TEMPLATE,
    format: flags.Format = None,
    subtype: flags.Subtype = None,
    model_rate: flags.ModelRate = None,
    device: flags.Device = "auto",
    threads: flags.Threads = None,
    shard: flags.Shard = None,
    cluster: flags.Cluster = None,
    json: flags.Json = False,
    overwrite: flags.Overwrite = False,
    quiet: flags.Quiet = False,
) -> None:
    """Remove noise from speech.

    The default model is tf-splitnet. The model denoiser is faster, and leaves more noise.

    \b
    Examples:
      sepcli denoise noisy.wav -o clean.wav
      sepcli denoise interviews/ -o clean --max-attenuation 12
      sepcli denoise long.wav --model denoiser
      sepcli denoise noisy.wav --model wiener --residual
    """
    from sepcli.cli.batch import run_batch
    from sepcli.cli.request import BatchRequest
    from sepcli.inference.separator import Separator

    request = BatchRequest(
        inputs=inputs or [],
        file_list=files_from,
        root=root,
        output=output,
        name_template=name_template,
        format=format,
        subtype=subtype,
        references=references or [],
        write_rttm=False,
        write_plot=plot,
        write_videos=False,
        overwrite=overwrite,
        shard=shard,
        cluster_address=cluster,
        print_json=json,
        quiet=quiet,
    )
    separator = Separator(
        model,
        denoise=True,
        max_attenuation=max_attenuation,
        residual=residual,
        raw=raw,
        channel=channel,
        model_rate=model_rate,
        device=device,
        threads=threads,
    )
    run_batch(separator, request)
