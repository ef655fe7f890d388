"""Lightning callbacks for checkpoints, safety checks, sample images and exports."""
