"""Made-up patients in real file formats. They show that code works, never how accurate it is."""
